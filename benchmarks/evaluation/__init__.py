"""Loading a trained agent, running its episodes, and drawing its options."""
