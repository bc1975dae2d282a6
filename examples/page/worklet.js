// The exported stream on the audio thread. Its frames come a pulse at a time, so they wait in a queue.

const QUANTUM = 128, PAGE = 65536, STACK = 65536;
const aligned = (bytes) => Math.ceil(bytes / 64) * 64;

registerProcessor("denoiser", class extends AudioWorkletProcessor {
  // `length` is a recording's, in samples. The microphone has none.
  constructor({ processorOptions: { code, latency, length = Infinity } }) {
    super();
    // The object file runs unlinked. Its data comes first in memory, and is smaller than the file.
    const stackTop = aligned(code.byteLength) + STACK;
    const memory = new WebAssembly.Memory({ initial: Math.ceil(stackTop / PAGE) });
    const env = {
      __linear_memory: memory,
      __stack_pointer: new WebAssembly.Global({ value: "i32", mutable: true }, stackTop),
      __indirect_function_table: new WebAssembly.Table({ element: "anyfunc", initial: 0 }),
    };
    this.library = new WebAssembly.Instance(new WebAssembly.Module(code), { env }).exports;

    const room = 2 * (latency + QUANTUM);
    this.stream = stackTop;
    this.table = this.stream + aligned(this.library.denoiser_size());
    const input = this.table + 64, queue = input + 4 * QUANTUM;
    memory.grow(Math.ceil((queue + 4 * room - stackTop) / PAGE));
    this.words = new Int32Array(memory.buffer, this.table, 3); // inputs[0], outputs[0] and counts[0]
    this.words[0] = input;
    this.input = new Float32Array(memory.buffer, input, QUANTUM);
    this.queue = new Float32Array(memory.buffer, queue, room);
    this.queued = latency; // silence, so that the queue never runs dry
    this.left = length;
    this.library.denoiser_reset(this.stream);
  }

  process([[noisy]], [[clean]]) {
    const { library, stream, table } = this;
    if (this.left > 0) {
      const frames = Math.min(QUANTUM, this.left);
      if (noisy) this.input.set(noisy);
      else this.input.fill(0);
      this.aim();
      this.collect(library.denoiser_push(stream, table, frames, table + 4, table + 8));
      this.left -= frames;
      if (this.left === 0) {
        this.aim();
        this.collect(library.denoiser_close(stream, table + 4, table + 8));
      }
    }
    const count = Math.min(QUANTUM, this.queued);
    for (let k = 0; k < count; k++) clean[k] = this.queue[k];
    this.queue.copyWithin(0, count, this.queued);
    this.queued -= count;
    return true;
  }

  aim() {
    this.words[1] = this.queue.byteOffset + 4 * this.queued;
  }

  collect(flags) {
    if (flags) throw new Error(`the stream set the flags ${flags}`);
    this.queued += this.words[2];
  }
});
