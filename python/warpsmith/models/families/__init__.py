"""One file a family of models. Each has RULES, and is listed in ../_optimize.py."""
