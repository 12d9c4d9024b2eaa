"""The built-in `code`: a row's tests, the sandbox that runs a response against them, and its score."""
