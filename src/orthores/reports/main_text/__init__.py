"""Single figures at a paper's size, of the arms and blocks that the author chooses."""
