"""How a script's process joins its supervisor, or stands in for one."""
