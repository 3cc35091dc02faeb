"""``learning_rate="auto"``: plan a fit from its data, so that it serves unseen rows."""
