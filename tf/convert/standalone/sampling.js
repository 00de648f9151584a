// Chooses the next token.

/** Draws an id from the likeliest ones that together hold `topP`. Returns null if all are banned. */
export function sample(logProbs, temperature, topP, random) {
  let best = 0;
  for (let id = 1; id < logProbs.length; id++) {
    if (logProbs[id] > logProbs[best]) best = id;
  }
  if (logProbs[best] === -Infinity) return null;
  if (temperature === 0) return best;

  const weights = logProbs.map((logProb) => Math.exp((logProb - logProbs[best]) / temperature));
  const threshold = topP < 1 ? smallestWeightKept(weights, topP) : 0;
  const kept = weights.map((weight) => (weight >= threshold ? weight : 0));
  let remaining = random() * sum(kept);
  for (let id = 0; id < kept.length; id++) {
    remaining -= kept[id];
    if (remaining < 0) return id;
  }
  return best; // Only a rounding error leads here.
}

function smallestWeightKept(weights, topP) {
  const total = sum(weights);
  // Smaller weights than this hold less than 1 - topP even together, so they need no sorting.
  const negligible = ((1 - topP) * total) / weights.length;
  const descending = weights.filter((weight) => weight >= negligible).sort();
  descending.reverse();
  let held = 0;
  for (const weight of descending) {
    held += weight;
    if (held >= topP * total) return weight;
  }
  return 0;
}

function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}

/** Returns a repeatable replacement for Math.random. It scrambles the bits of a counter. */
export function seededRandom(seed) {
  let counter = seed;
  return () => {
    counter = (counter + 0x9e3779b9) >>> 0;
    let bits = Math.imul(counter ^ (counter >>> 16), 0x85ebca6b);
    bits = Math.imul(bits ^ (bits >>> 13), 0xc2b2ae35);
    return ((bits ^ (bits >>> 16)) >>> 0) / 2 ** 32;
  };
}
