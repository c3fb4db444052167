"""What is stored and how. This package knows no broker and no processes."""
