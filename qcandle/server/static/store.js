// Conversations in IndexedDB, which has room for their attachments.

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(new Error(`The browser cannot keep conversations: ${request.error}`));
  });

const opening = indexedDB.open("qcandle", 1);
opening.onupgradeneeded = () => opening.result.createObjectStore("conversations", { keyPath: "id" });
const database = result(opening);

const table = async (mode) => (await database).transaction("conversations", mode).objectStore("conversations");

export const loadAll = async () => result((await table("readonly")).getAll());
export const save = async (conversation) => result((await table("readwrite")).put(conversation).transaction);
export const remove = async (conversation) => result((await table("readwrite")).delete(conversation.id).transaction);
