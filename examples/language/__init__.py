"""What chat.py and serve.py share. `model.py` is the language model itself."""
