"""Where things are kept: the database, the uploaded files and scratch folders."""
