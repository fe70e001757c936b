"""Where model graphs and their first weights come from."""
