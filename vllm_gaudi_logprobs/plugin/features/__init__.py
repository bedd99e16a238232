"""The plugin's own features: what each patches, and which names of upstream it relies on.

`doctor` reads these files in any environment, so a hook imports what it calls only when it runs.
"""
