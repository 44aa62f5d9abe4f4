// Instances of a test's own, on loopback, in a temporary directory. With BROKERS set, they run on Kafka.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { chmodSync, chownSync, copyFileSync, mkdirSync, mkdtempSync, readFileSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { basename, join } from "node:path";

/** @import { ChildProcess } from "node:child_process" */

export const PROGRAM = process.env.ANABRANCH ?? "anabranch";
const NOBODY = 65534;

export class Sandbox {
  #path = mkdtempSync(join(tmpdir(), "anabranch-"));
  #program = PROGRAM;
  /** @type {{ uid?: number, gid?: number }} */
  #user = {};
  #log = process.env.BROKERS ? ["--brokers", process.env.BROKERS] : [];
  /** @type {ChildProcess[]} */
  #children = [];
  /** @type {Map<string, { child: ChildProcess, settings: Record<string, string> }>} The latest process of each instance. */
  #instances = new Map();
  /** It sets this test's application and topics apart from the others on a shared broker. */
  id = basename(this.#path);

  /** @type {(name: string, flags?: Record<string, string>) => Promise<string>} Gives its address once it has joined. */
  start(name, flags = {}) {
    mkdirSync(join(this.#path, name), { recursive: true });
    const settings = { listen: "127.0.0.1:0", workers: "1", "park-timeout": "1h", "instance-id": name, ...(process.env.BROKERS && { app: this.id }), ...flags };
    const words = ["run", name, ...this.#log, ...Object.entries(settings).flatMap(([flag, value]) => [`--${flag}`, value])];
    const child = spawn(this.#program, words, { cwd: this.#path, stdio: ["ignore", "ignore", "pipe"], ...this.#user });
    this.#children.push(child);
    this.#instances.set(name, { child, settings });
    return new Promise((resolve, reject) => {
      let [log, hasJoined] = ["", false];
      child.on("error", reject).on("exit", () => reject(new Error(log)));
      child.stderr.on("data", (chunk) => {
        if (hasJoined) return;
        log += chunk;
        const url = /listening on (\S+)/.exec(log)?.[1];
        if (!url || !log.includes("rebalanced")) return;
        [hasJoined, settings.listen] = [true, new URL(url).host];
        resolve(url);
      });
    });
  }

  /** @type {(name: string, signal: NodeJS.Signals) => void} */
  signal(name, signal) {
    assert.ok(this.#instances.get(name)?.child.kill(signal));
  }

  /** @type {(name: string) => Promise<void>} */
  async kill(name) {
    const child = this.#instances.get(name)?.child;
    assert.ok(child?.kill("SIGKILL"));
    await once(/** @type {ChildProcess} */ (child), "exit");
  }

  /** @type {(name: string) => Promise<string>} At the address that it had. */
  startAgain(name) {
    return this.start(name, this.#instances.get(name)?.settings);
  }

  /** @type {() => void} Root may write into any folder, so under root the instances that follow run as another user. */
  dropPrivileges() {
    if (process.getuid?.() !== 0) return;
    // That user may not reach the program where it was built.
    copyFileSync(PROGRAM, (this.#program = join(this.#path, "anabranch")));
    chownSync(this.#path, NOBODY, NOBODY);
    this.#user = { uid: NOBODY, gid: NOBODY };
  }

  /** @type {(folder: string, isWritable: boolean) => void} */
  allowWriting(folder, isWritable) {
    chmodSync(join(this.#path, folder), isWritable ? 0o777 : 0o555);
  }

  /** @type {(file: string, text: string) => void} As an editor saves it. */
  save(file, text) {
    mkdirSync(join(this.#path, file, ".."), { recursive: true });
    writeFileSync(join(this.#path, ".saving"), text);
    renameSync(join(this.#path, ".saving"), join(this.#path, file));
  }

  /** @type {(file: string) => string} */
  read(file) {
    return readFileSync(join(this.#path, file), "utf8");
  }

  /** @type {(topic: string, values: unknown[], ...flags: string[]) => void} */
  produce(topic, values, ...flags) {
    const input = values.map((value) => JSON.stringify(value)).join("\n");
    execFileSync(PROGRAM, ["produce", topic, "--format", "jsonl", ...this.#log, ...flags], { cwd: this.#path, input, stdio: "pipe" });
  }

  /** @type {(...words: string[]) => void} */
  command(...words) {
    execFileSync(PROGRAM, [...words, ...this.#log], { cwd: this.#path, stdio: "pipe" });
  }

  /** @type {() => Promise<void>} */
  async close() {
    const alive = this.#children.filter((child) => child.exitCode === null && child.signalCode === null);
    await Promise.all(alive.map((child) => child.kill("SIGKILL") && once(child, "exit")));
    for (const name of this.#instances.keys()) this.allowWriting(name, true);
    rmSync(this.#path, { recursive: true });
  }
}
