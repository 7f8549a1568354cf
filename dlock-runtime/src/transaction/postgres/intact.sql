-- Fails if the transaction has failed, or the body has ended it. No input.
SELECT {prefix}_intact()
