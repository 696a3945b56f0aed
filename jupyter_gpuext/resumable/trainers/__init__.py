"""Lets the training call of Hugging Face, Lightning and Keras go on, with no callback in the user's code."""
