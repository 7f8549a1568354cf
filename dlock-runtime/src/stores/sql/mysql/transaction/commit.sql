-- Input: `@dlock_check`. Commits if it is true. Otherwise rolls back.
-- Invariant: the server ends the transaction by itself, since an error would leave the keys' rows
-- locked. Turning autocommit on is the one commit that can depend on a value.
SET autocommit = IF(@dlock_check, 1, 0);
ROLLBACK AND NO CHAIN NO RELEASE;
