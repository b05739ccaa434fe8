"""Bounds on what is read, set well above real use so that a wrong or hostile file is refused quickly.

A document, or a JSON file that is one object, counts as a record, and `skip_bad` skips one that is too large. The bound
on a template's characters covers its output, its variables and its repetitions.
"""

RECORD_CHARACTERS = 16_000_000
JSON_SIZE = 1_000_000_000  # Bytes on disk, and characters once unzipped, of a JSON file that is read whole.
NESTING = 64
MESSAGES = 10_000  # In one conversation.
ANSWERS = 256  # To one prompt.
IMAGE_PIXELS, IMAGE_BYTES = 80_000_000, 250_000_000  # Of one image, and of its file.

# For one rendering of a chat template.
TEMPLATE_STEPS = 500_000
TEMPLATE_SECONDS = 10
TEMPLATE_CHARACTERS = 4 * RECORD_CHARACTERS
CLASSES = 50_000
