-- Input: {values}, each a name, `@dlock_now`, 0 and `@dlock_pin`, in order; {span}. No output.
-- Invariant: afterwards each key has a row, which is not swept for {span} microseconds.
SET @dlock_now = {now}, @dlock_pin = {now} + {span};
INSERT INTO {keys} (name, ticket, expires, pinned) VALUES {values}
ON DUPLICATE KEY UPDATE pinned = GREATEST(pinned, VALUES(pinned));
