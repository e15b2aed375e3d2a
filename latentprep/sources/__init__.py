"""Lists, tables and folders become `Item`s: a media path with its caption."""
