"""The plain records that pass between the stages and make up `results.json`."""
