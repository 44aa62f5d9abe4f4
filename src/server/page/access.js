// Whose token this tab has, and what its role allows. The instance enforces that; the page only leaves the rest out.

import { call } from "./api.js";

/** @import { Access, Role } from "./types.js" */

/** @type {Role[]} Each may do all that those before it may. */
const ROLES = ["read", "steer", "edit"];

/** @type {Access} */
export let access = { name: null, role: "read" };

/** @type {(role: Role) => boolean} */
export const may = (role) => ROLES.indexOf(access.role) >= ROLES.indexOf(role);

/** @type {() => Promise<void>} */
export async function readAccess() {
  access = await call("v1/access");
}
