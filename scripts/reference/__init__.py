"""What the scripts share: diffusers and transformers, set up as Bulkhead's oracle."""
