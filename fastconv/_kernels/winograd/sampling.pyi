SAMPLE: int
