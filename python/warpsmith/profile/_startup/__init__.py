"""A folder for PYTHONPATH, with nothing else in it that could shadow a program's own modules."""
