-- No input. Output: the stored format's version, or no row if the schema was not run to its end.
-- Invariant: changes nothing.
SELECT concat_ws(' ', version) FROM {prefix}_format ORDER BY version DESC LIMIT 1
