-- Notes the time for `commit_row.sql`. No input or output.
-- Invariant: changes no row.
SET @dlock_clock = {now}
