"""What vLLM saves for itself. These layers do nothing until vLLM is imported."""
