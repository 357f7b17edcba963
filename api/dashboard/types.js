// The parts of the API's replies that the pages read. Only the type checker loads this file.

/**
 * @typedef {object} Sandbox
 * @property {string} id
 * @property {string} name
 * @property {"provisioning" | "cloning" | "idle" | "archiving" | "archived" | "error"} state
 * @property {string | null} error
 * @property {number} vcpu
 * @property {number} memoryMiB
 * @property {number} diskGiB
 * @property {string} image
 * @property {string | null} host
 * @property {string | null} kernel
 * @property {boolean} kernelOutdated
 * @property {"shared" | "private" | null} visibility
 * @property {string} createdBy
 * @property {"owner" | "use" | "view" | null} access
 * @property {string | null} forkedFrom
 * @property {Record<string, string>} labels
 * @property {{mode: string, allow: string[]}} network
 * @property {boolean} snapshots
 * @property {boolean} memorySaved
 * @property {string | null} environment
 * @property {number | null} environmentVersion
 * @property {string | null} setupStatus
 * @property {string | null} setupError
 * @property {string | null} storedUpTo
 * @property {string | null} saveError
 * @property {number | null} hydrationPercent
 * @property {string | null} archiveAfter
 * @property {{status: string, error: string | null, reason: string} | null} stop
 * @property {Start | null} lastStart
 * @property {string} createdAt
 * @property {string} updatedAt
 * @property {string | null} dataExpiresAt
 * @property {string | null} dataExpiredAt
 */

/**
 * @typedef {object} Start
 * @property {string} machine
 * @property {boolean} warm
 * @property {{name: string, milliseconds: number}[]} phases
 * @property {string[]} warnings
 */

/**
 * @typedef {object} Snapshot
 * @property {string} id
 * @property {number} generation
 * @property {string} reason
 * @property {string} createdAt
 * @property {string | null} expiresAt
 * @property {number} sizeBytes
 */

/**
 * @typedef {object} Named
 * @property {string} name
 * @property {"saving" | "ready" | "failed"} status
 * @property {string | null} error
 * @property {string} sourceSandboxId
 * @property {string | null} snapshotId
 * @property {number | null} vcpu
 * @property {number | null} memoryMiB
 * @property {number | null} diskGiB
 * @property {string | null} image
 * @property {Record<string, string>} labels
 * @property {string} createdAt
 */

/**
 * @typedef {object} Entry
 * @property {string} path
 * @property {"file" | "dir" | "symlink"} kind
 * @property {number} [size]
 * @property {string} mode
 * @property {string} modifiedAt
 * @property {string} [target]
 */

/** @typedef {{sandboxId: string, generation: number, truncated: boolean, entries: Entry[]}} Tree */
/** @typedef {{change: "added" | "changed" | "removed", path: string, kind: Entry["kind"]}} Change */
/** @typedef {{id: string, name: string, type: "personal" | "org", active: boolean}} Org */
/** @typedef {{login: string, operator: boolean}} Account */

/**
 * @typedef {object} Standing
 * @property {string | null} plan
 * @property {number | null} balanceDollars
 * @property {number} includedHours
 * @property {number} includedHoursLeft
 * @property {boolean} empty
 * @property {number} running
 * @property {number | null} maxRunning
 * @property {number} storedBytes
 * @property {number | null} maxStoredBytes
 */

/**
 * @typedef {object} UsageRow
 * @property {string} owner
 * @property {string} createdBy
 * @property {string} sandboxId
 * @property {string} name
 * @property {string} type
 * @property {number} runningSeconds
 * @property {number} billableSeconds
 * @property {number} dollars
 */

/**
 * @typedef {object} Host
 * @property {string} id
 * @property {string} name
 * @property {string | null} address
 * @property {"up" | "stopped" | "lost"} state
 * @property {boolean} draining
 * @property {boolean} current
 * @property {string} hypervisor
 * @property {string} version
 * @property {number} sandboxes
 * @property {number} memoryTotalBytes
 * @property {number} memoryFreeBytes
 * @property {string} seenAt
 */

export {};
