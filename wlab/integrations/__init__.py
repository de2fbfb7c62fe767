"""wlab in a loop that is not its own: `wlab.attach`, `wlab run`, and the callbacks for Lightning and Transformers."""
