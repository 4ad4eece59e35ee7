"""Accuracy and speed on the real arrays of ../shared/data. The tests assert the same measures."""
