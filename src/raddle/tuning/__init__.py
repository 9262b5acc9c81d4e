"""Searches a kernel's constants and schedules for the fastest.

search       the search itself, and `rd.tune`
variations   the constants and schedules that it tries
sample       the reference's results, against which it checks each candidate
results      the file that keeps each candidate's outcome
"""
