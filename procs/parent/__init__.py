"""The parent process: spawning, watchdog, health, web app and the supervisorctl protocol."""
