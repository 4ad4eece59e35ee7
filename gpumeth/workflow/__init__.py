"""Pipeline files, and the job arrays that run them. This builds on the public functions."""
