SAMPLE: int
WORD: int
