"""A sample's values: their options, codecs, nesting and collation."""
