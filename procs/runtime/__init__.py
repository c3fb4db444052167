"""What every process needs: settings, logs, forking, waiting and the shared-memory board."""
