const $ = (id) => document.getElementById(id);
const { rate, pulse, delay } = await (await fetch("denoiser.json")).json();
const code = await (await fetch("denoiser.o")).arrayBuffer();
const latency = delay + pulse;
const MOST_MINUTES = 30, MOST_BYTES = 2 ** 29; // a recording is held in memory

async function denoiser(context, length) {
  await context.audioWorklet.addModule("worklet.js");
  return new AudioWorkletNode(context, "denoiser", {
    channelCount: 1,
    channelCountMode: "explicit",
    outputChannelCount: [1],
    processorOptions: { code, latency, length },
  });
}

async function denoised(buffer) {
  const context = new OfflineAudioContext(1, buffer.length + latency, rate);
  const source = new AudioBufferSourceNode(context, { buffer }), node = await denoiser(context, buffer.length);
  const failed = new Promise((_, reject) => (node.onprocessorerror = (event) => reject(new Error(event.message))));
  source.connect(node).connect(context.destination);
  source.start();
  return (await Promise.race([context.startRendering(), failed])).getChannelData(0).subarray(latency);
}

function wav(samples) {
  const size = samples.byteLength, words = (...numbers) => new Uint32Array(numbers);
  const format = [words(16), new Uint16Array([3, 1]), words(rate, 4 * rate), new Uint16Array([4, 32])];
  return new Blob(["RIFF", words(36 + size), "WAVEfmt ", ...format, "data", words(size), samples], { type: "audio/wav" });
}

function show(name, samples, blob) {
  URL.revokeObjectURL($(name).src);
  $(name).src = URL.createObjectURL(blob);
  const canvas = $(`${name}-wave`), pen = canvas.getContext("2d"), step = samples.length / canvas.width;
  pen.clearRect(0, 0, canvas.width, canvas.height);
  pen.fillStyle = "#3b82c4";
  for (let x = 0; x < canvas.width; x++) {
    const peak = samples.subarray(x * step, (x + 1) * step + 1).reduce((most, y) => Math.max(most, Math.abs(y)), 0);
    pen.fillRect(x, ((1 - peak) * canvas.height) / 2, 1, Math.max(peak * canvas.height, 1));
  }
}

$("file").onchange = async ({ target }) => {
  const [file] = target.files;
  if (!file) return;
  target.disabled = $("results").hidden = true;
  $("file-status").textContent = `Working on ${file.name}…`;
  try {
    if (file.size > MOST_BYTES) throw new Error(`it is larger than ${MOST_BYTES / 2 ** 20} MiB`);
    const buffer = await new OfflineAudioContext(1, 1, rate).decodeAudioData(await file.arrayBuffer());
    if (buffer.duration > 60 * MOST_MINUTES) throw new Error(`it is longer than ${MOST_MINUTES} minutes`);
    const began = performance.now(), clean = await denoised(buffer), seconds = (performance.now() - began) / 1000;
    show("noisy", buffer.getChannelData(0), file);
    show("clean", clean, wav(clean));
    $("download").href = $("clean").src;
    $("results").hidden = false;
    $("file-status").textContent = `Denoised ${buffer.duration.toFixed(1)} s of ${file.name} in ${seconds.toFixed(2)} s.`;
  } catch (error) {
    $("file-status").textContent = `Cannot denoise ${file.name}: ${error.message}`;
  }
  target.disabled = false;
};

function meter(node, element) {
  const analyser = node.connect(new AnalyserNode(node.context)), samples = new Float32Array(analyser.fftSize);
  (function update() {
    analyser.getFloatTimeDomainData(samples);
    const power = node.context.state === "closed" ? 0 : samples.reduce((sum, y) => sum + y * y, 0) / samples.length;
    element.value = 10 * Math.log10(power + 1e-12);
    if (node.context.state !== "closed") requestAnimationFrame(update);
  })();
}

// Gives the function that stops it.
async function listen() {
  const audio = { noiseSuppression: false, autoGainControl: false, echoCancellation: false };
  const mediaStream = await navigator.mediaDevices.getUserMedia({ audio });
  const context = new AudioContext({ sampleRate: rate });
  const source = context.createMediaStreamSource(mediaStream), node = await denoiser(context);
  node.onprocessorerror = (event) => ($("microphone-status").textContent = `Stopped: ${event.message}`);
  source.connect(node).connect(context.destination);
  meter(source, $("noisy-level"));
  meter(node, $("clean-level"));
  return () => {
    mediaStream.getTracks().forEach((track) => track.stop());
    context.close();
  };
}

let stop = null;
$("microphone").onclick = async ({ target }) => {
  target.disabled = true;
  try {
    stop?.();
    stop = stop ? null : await listen();
    $("microphone-status").textContent = stop ? `Listening. The suppressor adds ${(1000 * latency) / rate} ms.` : "";
  } catch (error) {
    $("microphone-status").textContent = `Cannot use the microphone: ${error.message}`;
  }
  target.textContent = stop ? "Stop" : "Start";
  target.disabled = false;
};

$("file").disabled = $("microphone").disabled = false;
$("file-status").textContent = "Channels are mixed into one.";
