// Downloads the model's files and the libraries that run it. Nothing is ever uploaded.

// To host the libraries yourself, copy these files into the model's folder and change each `url`.
export const LIBRARIES = {
  runtime: {
    url: "https://cdn.jsdelivr.net/npm/onnxruntime-web@1.31.1/dist/ort.wasm.bundle.min.mjs",
    bytes: 77024,
    integrity: "sha384-6BIdAwCg9wGA2hDYLN3zCVAyr+OTK4s2qFUOqXyyOMHOmbTE+W9CyVIpApOKhHN8",
  },
  webAssembly: {
    url: "https://cdn.jsdelivr.net/npm/onnxruntime-web@1.31.1/dist/ort-wasm-simd-threaded.wasm",
    bytes: 14848852,
    integrity: "sha384-bQJgW/bZhNOlc9KU45Zu0dyd0EFfNpkOZjfHyH/90dkZQSBBGkFTsAJaabSyYA4Z",
  },
  tokenizers: {
    url: "https://cdn.jsdelivr.net/npm/@huggingface/tokenizers@0.2.0/dist/tokenizers.min.mjs",
    bytes: 36601,
    integrity: "sha384-Tl2lMbeE3RCGFLOUGQ7LhvaagysxiOw/9dulz2sD6jxNa1MckRJQBbYdVHhOoqEs",
  },
};

/** Fetches files, and calls `onProgress(received, expected)` with their bytes in total. */
export class Downloads {
  #expected = 0;
  #received = 0;
  #onProgress;

  constructor(onProgress) {
    this.#onProgress = onProgress;
  }

  async json(url) {
    const text = await (await request(url)).text();
    try {
      return JSON.parse(text);
    } catch {
      throw damaged(url);
    }
  }

  /** Returns a file's content, which must have the given size and any given hash. */
  async bytes({ url, bytes, integrity }) {
    this.#expected += bytes;
    const content = new Uint8Array(bytes);
    const reader = (await request(url)).body.getReader();
    let length = 0;
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      if (length + chunk.value.length > bytes) throw damaged(url);
      content.set(chunk.value, length);
      length += chunk.value.length;
      this.#received += chunk.value.length;
      this.#onProgress(this.#received, this.#expected);
    }
    if (length < bytes) throw damaged(url);
    if (integrity) await checkIntegrity(content, integrity, url);
    return content;
  }

  async module(library) {
    const blob = new Blob([await this.bytes(library)], { type: "text/javascript" });
    return import(URL.createObjectURL(blob));
  }
}

async function request(url) {
  // A model that was exported again must not be mixed with the cached files of the earlier one.
  const cache = url.startsWith("https:") ? "default" : "no-cache";
  const response = await fetch(url, { cache }).catch(() => null);
  if (!response) {
    throw new Error(`${url} could not be downloaded. Check the connection, and reload the page.`);
  }
  if (!response.ok) {
    throw new Error(`${url} is missing (HTTP ${response.status}). Copy the whole folder again.`);
  }
  return response;
}

/** Has the browser check the hash. Checked during the download, it would show no progress. */
async function checkIntegrity(content, integrity, url) {
  const localUrl = URL.createObjectURL(new Blob([content]));
  try {
    await fetch(localUrl, { integrity });
  } catch {
    throw damaged(url);
  } finally {
    URL.revokeObjectURL(localUrl);
  }
}

function damaged(url) {
  return new Error(
    `${url} is not the file that this page expects. Reload the page, or copy the folder again.`,
  );
}
