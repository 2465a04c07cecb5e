"""Write a run's model as a GGUF file, for llama.cpp and Ollama."""
