"""A client of a vLLM server, for trainers and for the commands.

Only `errors` may be imported by code that must start without numpy and urllib3.
"""
