// Renders the scene that viewer.py embeds. Cloud names enter the document only through textContent.
"use strict";

const select = (selector) => document.querySelector(selector);
const scene = JSON.parse(select("#scene").textContent);
const canvas = select("canvas");
const gl = canvas.getContext("webgl2", { antialias: false });
if (!gl) {
  select("#help").textContent = "This page needs a browser with WebGL 2.";
  throw new Error("WebGL 2 is not available");
}

// The first pass renders color and depth. The second applies eye-dome lighting to points. Both match raster.py.
const geometryProgram = createProgram(
  `layout(location = 0) in vec3 position;
  layout(location = 1) in vec3 color;
  uniform mat3 rotation;
  uniform vec3 center, scale;
  uniform float diameter;
  out vec3 vertexColor, viewPosition;
  void main() {
    viewPosition = (position - center) * rotation;
    gl_Position = vec4(viewPosition.xzy * scale, 1);
    gl_PointSize = diameter;
    vertexColor = color;
  }`,
  `in vec3 vertexColor, viewPosition;
  uniform bool isMesh;
  out vec4 fragmentColor;
  void main() {
    vec3 normal = cross(normalize(dFdx(viewPosition)), normalize(dFdy(viewPosition)));
    if (!isMesh && length(gl_PointCoord - 0.5) > 0.5) discard;
    float brightness = isMesh ? 0.35 + 0.65 * abs(dot(normalize(normal), vec3(-0.36, -0.8, 0.48))) : 1.0;
    fragmentColor = vec4(brightness * vertexColor, 1);
  }`,
);
const lightingProgram = createProgram(
  `void main() { gl_Position = vec4(gl_VertexID == 1 ? 3 : -1, gl_VertexID == 2 ? 3 : -1, 0, 1); }`,
  `uniform highp sampler2D colors, depths;
  uniform float diameter, depthScale;
  out vec4 fragmentColor;
  float sampleDepth(vec2 pixel) { return texture(depths, pixel / vec2(textureSize(depths, 0))).r; }
  void main() {
    float depth = sampleDepth(gl_FragCoord.xy), occlusion = 0.0;
    for (int i = 0; i < 16; i++) {
      float radius = max((i < 8 ? 0.75 : 2.5) * diameter, 1.0), angle = radians(45.0) * float(i);
      float neighborDepth = sampleDepth(gl_FragCoord.xy + radius * vec2(cos(angle), sin(angle)));
      float slope = max(depth - neighborDepth, 0.0) * depthScale / radius;
      occlusion += (1.0 + 0.7 * cos(angle - radians(135.0))) * slope / (slope + 1.5);
    }
    vec3 color = texelFetch(colors, ivec2(gl_FragCoord.xy), 0).rgb;
    fragmentColor = vec4(depth < 1.0 ? color * exp(-1.8 * occlusion / 16.0) : vec3(1), 1);
  }`,
);
const CLIP_DISTANCE = 50; // from the center to the near and far planes, in panel widths
const framebuffer = gl.createFramebuffer();
const textures = [gl.createTexture(), gl.createTexture()];
const layers = scene.layers.map(uploadLayer);
const createCamera = () => ({ azimuth: scene.azimuth, elevation: scene.elevation, zoom: 1, center: [0, 0, 0] });
let camera = createCamera();
let layerIndex = 0;
const colorSelect = select("select");

function createProgram(...sources) {
  const program = gl.createProgram();
  [gl.VERTEX_SHADER, gl.FRAGMENT_SHADER].forEach((type, index) => {
    const shader = gl.createShader(type);
    gl.shaderSource(shader, `#version 300 es\nprecision highp float;\n${sources[index]}`);
    gl.compileShader(shader);
    gl.attachShader(program, shader);
  });
  gl.linkProgram(program);
  return program;
}

function uploadLayer(layer) {
  const vertexArray = gl.createVertexArray();
  gl.bindVertexArray(vertexArray);
  const pointCount = uploadBuffer(gl.ARRAY_BUFFER, layer.points).byteCount / 12;
  gl.vertexAttribPointer(0, 3, gl.FLOAT, false, 0, 0);
  for (const location of [0, 1]) gl.enableVertexAttribArray(location);
  const isMesh = layer.faces !== null;
  const vertexCount = isMesh ? uploadBuffer(gl.ELEMENT_ARRAY_BUFFER, layer.faces).byteCount / 4 : pointCount;
  return { vertexArray, isMesh, vertexCount, colors: layer.colors, colorBuffers: {} };
}

// Creates a buffer and leaves it bound to `target`.
function uploadBuffer(target, base64) {
  const [buffer, bytes] = [gl.createBuffer(), decodeBase64(base64)];
  gl.bindBuffer(target, buffer);
  gl.bufferData(target, bytes, gl.STATIC_DRAW);
  return { buffer, byteCount: bytes.length };
}

function drawLayer({ vertexArray, isMesh, vertexCount, colors, colorBuffers }) {
  const mode = colorSelect.value;
  gl.bindVertexArray(vertexArray);
  colorBuffers[mode] ??= uploadBuffer(gl.ARRAY_BUFFER, colors[mode]).buffer;
  gl.bindBuffer(gl.ARRAY_BUFFER, colorBuffers[mode]);
  gl.vertexAttribPointer(1, 3, gl.UNSIGNED_BYTE, true, 0, 0);
  gl.uniform1i(gl.getUniformLocation(geometryProgram, "isMesh"), isMesh);
  if (isMesh) gl.drawElements(gl.TRIANGLES, vertexCount, gl.UNSIGNED_INT, 0);
  else gl.drawArrays(gl.POINTS, 0, vertexCount);
}

function decodeBase64(base64) {
  const text = atob(base64);
  return new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
}

// Returns rows that point right, into and up the screen.
function computeViewRotation() {
  const [azimuth, elevation] = [camera.azimuth, camera.elevation].map((degrees) => (degrees * Math.PI) / 180);
  const [cosA, sinA, cosE, sinE] = [Math.cos(azimuth), Math.sin(azimuth), Math.cos(elevation), Math.sin(elevation)];
  return [[cosA, -sinA, 0], [cosE * sinA, cosE * cosA, -sinE], [sinE * sinA, sinE * cosA, cosE]];
}

function computePixelsPerUnit() {
  return camera.zoom * Math.min(canvas.width, canvas.height / scene.aspect_ratio);
}

function resizeCanvas() {
  canvas.width = Math.max(canvas.clientWidth * devicePixelRatio, 1);
  canvas.height = Math.max(canvas.clientHeight * devicePixelRatio, 1);
  gl.viewport(0, 0, canvas.width, canvas.height);
  gl.bindFramebuffer(gl.FRAMEBUFFER, framebuffer);
  [
    [gl.COLOR_ATTACHMENT0, gl.RGBA8, gl.RGBA, gl.UNSIGNED_BYTE],
    [gl.DEPTH_ATTACHMENT, gl.DEPTH_COMPONENT32F, gl.DEPTH_COMPONENT, gl.FLOAT],
  ].forEach(([attachment, internalFormat, format, type], unit) => {
    gl.activeTexture(gl.TEXTURE0 + unit);
    gl.bindTexture(gl.TEXTURE_2D, textures[unit]);
    gl.texImage2D(gl.TEXTURE_2D, 0, internalFormat, canvas.width, canvas.height, 0, format, type, null);
    for (const key of [gl.TEXTURE_MIN_FILTER, gl.TEXTURE_MAG_FILTER]) gl.texParameteri(gl.TEXTURE_2D, key, gl.NEAREST);
    for (const key of [gl.TEXTURE_WRAP_S, gl.TEXTURE_WRAP_T]) gl.texParameteri(gl.TEXTURE_2D, key, gl.CLAMP_TO_EDGE);
    gl.framebufferTexture2D(gl.FRAMEBUFFER, attachment, gl.TEXTURE_2D, textures[unit], 0);
  });
  renderFrame();
}

function renderFrame() {
  const pixelsPerUnit = computePixelsPerUnit();
  // The diameter stops growing at a zoom of 3, so that a close-up separates the points.
  const sizeFactor = Math.min(1, 3 / camera.zoom) * 2 ** select("input").value;
  const diameter = Math.max(scene.point_diameter * pixelsPerUnit * sizeFactor, 1.5);
  const scale = [(2 * pixelsPerUnit) / canvas.width, (2 * pixelsPerUnit) / canvas.height, 1 / CLIP_DISTANCE];
  gl.bindFramebuffer(gl.FRAMEBUFFER, framebuffer);
  gl.enable(gl.DEPTH_TEST);
  gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
  gl.useProgram(geometryProgram);
  gl.uniformMatrix3fv(gl.getUniformLocation(geometryProgram, "rotation"), false, computeViewRotation().flat());
  gl.uniform3fv(gl.getUniformLocation(geometryProgram, "center"), camera.center);
  gl.uniform3fv(gl.getUniformLocation(geometryProgram, "scale"), scale);
  gl.uniform1f(gl.getUniformLocation(geometryProgram, "diameter"), diameter);
  drawLayer(layers[layerIndex]);

  gl.bindFramebuffer(gl.FRAMEBUFFER, null);
  gl.disable(gl.DEPTH_TEST);
  gl.useProgram(lightingProgram);
  gl.uniform1i(gl.getUniformLocation(lightingProgram, "depths"), 1);
  gl.uniform1f(gl.getUniformLocation(lightingProgram, "diameter"), diameter);
  const depthScale = layers[layerIndex].isMesh ? 0 : 2 * CLIP_DISTANCE * pixelsPerUnit;
  gl.uniform1f(gl.getUniformLocation(lightingProgram, "depthScale"), depthScale);
  gl.bindVertexArray(null);
  gl.drawArrays(gl.TRIANGLES, 0, 3);
}

function showLayer(index) {
  layerIndex = index;
  buttons.forEach((button, buttonIndex) => button.setAttribute("aria-pressed", buttonIndex === index));
  renderFrame();
}

function showColorMode() {
  select("#legend").replaceChildren();
  if (scene.legends[colorSelect.value]) renderLegend(scene.legends[colorSelect.value]);
  resizeCanvas(); // the legend may change the footer's height
}

function appendElement(parent, tag, text, style = {}) {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  Object.assign(element.style, style);
  return element;
}

function renderLegend({ title, labels, colors, is_continuous }) {
  const legend = select("#legend");
  const appendLabel = (text) => appendElement(legend, "span", text);
  const appendSwatch = (background, width) => appendElement(legend, "span", "", { background, width, height: "1em" });
  const cssColors = colors.map((color) => `rgb(${color})`);
  appendLabel(title);
  if (is_continuous) {
    appendLabel(labels[0]);
    appendSwatch(`linear-gradient(to right, ${cssColors})`, "8em");
    appendLabel(labels[1]);
    return;
  }
  labels.forEach((label, index) => {
    appendSwatch(cssColors[index], "1em");
    appendLabel(label);
  });
}

let lastDragEvent = null;
canvas.onpointerdown = (event) => (lastDragEvent = event);
onpointerup = onpointercancel = () => (lastDragEvent = null);
onpointermove = (event) => {
  if (event.pointerId !== lastDragEvent?.pointerId) return;
  const [dx, dy] = [event.clientX - lastDragEvent.clientX, event.clientY - lastDragEvent.clientY];
  if (event.shiftKey || event.buttons > 1) {
    const [right, , up] = computeViewRotation();
    const unitsPerPixel = devicePixelRatio / computePixelsPerUnit();
    camera.center = camera.center.map((value, axis) => value + unitsPerPixel * (dy * up[axis] - dx * right[axis]));
  } else {
    camera.azimuth += 0.4 * dx;
    camera.elevation = Math.min(Math.max(camera.elevation + 0.4 * dy, -90), 90);
  }
  lastDragEvent = event;
  renderFrame();
};
canvas.onwheel = (event) => {
  event.preventDefault();
  camera.zoom = Math.min(Math.max(camera.zoom * Math.exp(-0.002 * event.deltaY), 0.01), 1000);
  renderFrame();
};
canvas.ondblclick = () => {
  camera = createCamera();
  renderFrame();
};
canvas.oncontextmenu = (event) => event.preventDefault();
select("input").oninput = renderFrame;
colorSelect.onchange = showColorMode;
onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === " ") {
    event.preventDefault();
    document.activeElement.blur(); // otherwise the key also activates the focused button
    showLayer((layerIndex + 1) % layers.length);
  } else if (event.key.toLowerCase() === "c") {
    event.preventDefault();
    colorSelect.selectedIndex = (colorSelect.selectedIndex + 1) % colorSelect.length;
    showColorMode();
  } else if (layers[event.key - 1]) {
    showLayer(event.key - 1);
  }
};

document.title = scene.layers.map((layer) => layer.name).join(", ");
const buttons = scene.layers.map((layer) => appendElement(select("nav"), "button", `${layer.name}: ${layer.caption}`));
buttons.forEach((button, index) => (button.onclick = () => showLayer(index)));
for (const mode of Object.keys(scene.legends)) appendElement(colorSelect, "option", mode);
colorSelect.value = scene.color_mode;
onresize = resizeCanvas;
showColorMode();
showLayer(0);
