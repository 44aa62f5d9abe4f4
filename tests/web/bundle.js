// Builds the page's copy of CodeMirror, and its licences, from the versions in package-lock.json.
//
//   node tests/web/bundle.js           writes them
//   node tests/web/bundle.js --check   fails if the committed ones differ

import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";

import { build } from "esbuild";

const HERE = import.meta.dirname;
const VENDOR = join(HERE, "../../src/server/page/vendor");

/** @type {(...path: string[]) => string} */
const read = (...path) => readFileSync(join(...path), "utf8");

const { outputFiles, metafile } = await build({
  stdin: { contents: read(VENDOR, "codemirror.d.ts"), resolveDir: HERE },
  absWorkingDir: HERE,
  banner: { js: "/*! CodeMirror 6, built by tests/web/bundle.js. MIT licence: see codemirror.LICENSE. */" },
  bundle: true,
  format: "esm",
  metafile: true,
  minify: true,
  target: "es2022",
  write: false,
});

const packages = new Set(Object.keys(metafile.inputs).flatMap((path) => /^node_modules\/(?:@[^/]+\/)?[^/]+/.exec(path) ?? []));
const licences = [...packages].sort().map((folder) => {
  const { name, version, license } = JSON.parse(read(HERE, folder, "package.json"));
  if (license !== "MIT") throw new Error(`${name} is under ${license}, and the banner says MIT`);
  return `== ${name} ${version}\n\n${read(HERE, folder, "LICENSE").trim()}\n`;
});

for (const [name, text] of Object.entries({ "codemirror.js": outputFiles[0]?.text ?? "", "codemirror.LICENSE": licences.join("\n") })) {
  if (!process.argv.includes("--check")) writeFileSync(join(VENDOR, name), text);
  else if (read(VENDOR, name) !== text) throw new Error(`${name} is not what the pinned packages give: run \`node tests/web/bundle.js\``);
}
