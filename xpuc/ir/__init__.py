"""What passes and code generation share: the dialect and its verifier, indices, and typed views of ops."""
