-- Input: `@dlock_check` and `@dlock_freed`. Output: the second, or an overflow if the first is false.
-- Invariant: it comes last, so that a refused commit leaves the session restored. The limit
-- overrides `sql_select_limit`, which could skip it.
SELECT IF(@dlock_check, @dlock_freed, 9223372036854775807 + IF(@dlock_check, 0, 1)) LIMIT 1
