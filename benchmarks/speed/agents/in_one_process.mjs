// Runs the trials of mast.yml in one Node.js process, at the same concurrency.
import assert from "node:assert";
import { readFileSync } from "node:fs";

import { agent } from "./on_vercel.ts";

const config = JSON.parse(readFileSync("mast.yml", "utf8"));
const trials = config.scenarios.flatMap((scenario) => Array(config.trials).fill(scenario)).values();

async function runTrials() {
  for (const { input, expect } of trials) {
    assert((await agent.generate({ prompt: input })).text.includes(expect.output_contains));
  }
}

await Promise.all(Array.from({ length: config.agent.jobs }, runTrials));
