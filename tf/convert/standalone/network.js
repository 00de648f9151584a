// Runs the model's ONNX graphs. onnx.json has their shapes.

export class Network {
  #Tensor;
  #shapes;
  #read;
  #clusters = [];
  #positions;
  #cache = {}; // The keys and values of each layer. Token t has slot t mod `slots`.
  #recentIds;
  #tokensRead;

  /** `files` has the content of the graphs and of weights.bin, by their names. */
  static async create(runtime, shapes, files) {
    const externalData = [{ path: "weights.bin", data: files["weights.bin"] }];
    const load = (name) => runtime.InferenceSession.create(files[`${name}.onnx`], { externalData });

    const network = new Network();
    network.#Tensor = runtime.Tensor;
    network.#shapes = shapes;
    network.#read = await load("read");
    for (let cluster = 0; cluster < shapes.cutoffs.length - 1; cluster++) {
      network.#clusters.push(await load(`cluster_${cluster}`));
    }
    const positions = await load("positions");
    const distances = Int32Array.from({ length: shapes.farthest + 1 }, (_, distance) => distance);
    network.#positions = await positions.run({ distances: new runtime.Tensor(distances) });
    await positions.release();
    return network;
  }

  /** Forgets the text so far. A text starts on a memory of zeros. */
  reset() {
    const { n_layer, n_head, d_head, slots, ids_before } = this.#shapes;
    for (let layer = 0; layer < n_layer; layer++) {
      for (const name of [`keys.${layer}`, `values.${layer}`]) {
        const zeros = new Float32Array(n_head * slots * d_head);
        this.#cache[name] = new this.#Tensor(zeros, [n_head, 1, slots, d_head]);
      }
    }
    this.#recentIds = new Int32Array(ids_before).fill(-1);
    this.#tokensRead = 0;
  }

  /** Splits ids into the segments that `read` takes. */
  *segments(ids) {
    for (let start = 0; start < ids.length; start += this.#shapes.segment_length) {
      yield ids.slice(start, start + this.#shapes.segment_length);
    }
  }

  /** Reads the next ids of the text. Returns the softmax's input, with a row for each id. */
  async read(ids) {
    const withRecentIds = new Int32Array(this.#recentIds.length + ids.length);
    withRecentIds.set(this.#recentIds);
    withRecentIds.set(ids, this.#recentIds.length);
    const outputs = await this.#read.run({
      ids: new this.#Tensor(withRecentIds, [1, withRecentIds.length]),
      distances: this.#distances(ids.length),
      ...this.#positions,
      ...this.#cache,
    });
    this.#remember(outputs, ids.length);
    this.#recentIds = withRecentIds.subarray(ids.length);
    this.#tokensRead += ids.length;
    return outputs.hidden;
  }

  /** Reads the next ids. Returns, for each of them, the log-probability of every id to follow. */
  async predict(ids) {
    const hidden = await this.read(ids);
    const { cutoffs } = this.#shapes;
    const rows = ids.map(() => new Float64Array(cutoffs.at(-1)));
    let head;
    for (const [cluster, graph] of this.#clusters.entries()) {
      const { log_probs } = await graph.run({ hidden });
      head ??= log_probs;
      for (const [row, logProbs] of rows.entries()) {
        // The adaptive softmax's head has the frequent tokens, and then one entry for each tail.
        const ofCluster = cluster ? head.data[row * head.dims[1] + cutoffs[1] + cluster - 1] : 0;
        const withinCluster = log_probs.data.subarray(row * log_probs.dims[1]);
        for (let id = cutoffs[cluster]; id < cutoffs[cluster + 1]; id++) {
          logProbs[id] = ofCluster + withinCluster[id - cutoffs[cluster]];
        }
      }
    }
    return rows;
  }

  /** Returns how far each key lies before each new token. A negative distance hides a key. */
  #distances(length) {
    const { slots } = this.#shapes;
    const keys = slots + length;
    const distances = new Int32Array(length * keys);
    for (let key = 0; key < keys; key++) {
      const age = key < slots ? ((this.#tokensRead + slots - 1 - key) % slots) + 1 : slots - key;
      for (let query = 0; query < length; query++) {
        distances[query * keys + key] = query + age <= slots ? query + age : -1;
      }
    }
    return new this.#Tensor(distances, [length, keys]);
  }

  #remember(outputs, length) {
    const { n_head, d_head, slots } = this.#shapes;
    for (const [name, cache] of Object.entries(this.#cache)) {
      const added = outputs[`new_${name}`].data;
      for (let head = 0; head < n_head; head++) {
        for (let token = Math.max(0, length - slots); token < length; token++) {
          const start = (head * length + token) * d_head;
          const slot = (this.#tokensRead + token) % slots;
          cache.data.set(added.subarray(start, start + d_head), (head * slots + slot) * d_head);
        }
      }
    }
  }
}
