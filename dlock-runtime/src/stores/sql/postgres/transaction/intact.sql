-- Fails if the transaction has failed, or the body has ended it. No input.
-- Invariant: changes nothing.
SELECT {prefix}_intact()
