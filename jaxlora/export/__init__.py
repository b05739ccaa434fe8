"""Taking a tuned model elsewhere: GGUF files for llama.cpp and Ollama, and uploads to the Hugging Face Hub."""
