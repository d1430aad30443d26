"""From logits to text: sampling, stopping, constraints, speculation, and the scheduler that drives them."""
