"""What `scripts/bench` runs. Every trial checks that its work was done before it gives a figure."""
