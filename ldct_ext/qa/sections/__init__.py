"""Each part of the report of `ldct qa`, in words, tables and pictures."""
