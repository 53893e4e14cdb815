// The files of a message.

import { button } from './dom.js';
import { randomId, size } from './format.js';
import { h } from './vendor/preact.js';

/** The images that dsh takes, by how their bytes begin. A file's name often lies. */
const IMAGES = /** @type {const} */ ([
  ['image/png', /^\x89PNG/],
  ['image/jpeg', /^\xff\xd8\xff/],
  ['image/gif', /^GIF8[79]a/],
  ['image/webp', /^RIFF.{4}WEBP/s],
]);
/** dsh's defaults. */
const LIMITS = { images: 20, bytes: 20 * 2 ** 20, side: 8192, pixels: 64e6 };

/**
 * @typedef {object} Attached
 * @property {string} id
 * @property {string} name
 * @property {string} [imageType]
 * @property {File} [file] a reload loses it
 * @property {number} [progress] of its upload, from 0 to 1
 */

/**
 * Throws for a file that could not be sent.
 * @param {File} file
 * @param {Attached[]} others of the same message
 * @param {number} limit of a request, in bytes
 * @returns {Promise<Attached>}
 */
export async function attach(file, others, limit) {
  const head = await file.slice(0, 12).arrayBuffer().catch(() => {
    throw new Error(`${file.name} cannot be read. A folder cannot be attached.`);
  });
  const start = String.fromCharCode(...new Uint8Array(head));
  const imageType = IMAGES.find(([, signature]) => signature.test(start))?.[0];
  if (!file.size) throw new Error(`${file.name} is empty.`);
  if (!imageType && file.type.startsWith('image/') && file.type !== 'image/svg+xml') {
    throw new Error(`${file.name} is not a PNG, JPEG, WebP or GIF image.`);
  }
  // Images travel in the prompt itself, as base64.
  const images = others.filter((other) => other.imageType).reduce((sum, other) => sum + (other.file?.size ?? 0), file.size);
  if ((imageType ? (images * 4) / 3 : file.size) > limit) {
    throw new Error(`${file.name} is too large: a request may have ${size(limit)} (limits.body_bytes).`);
  }
  return { id: randomId(), name: file.name, imageType, file };
}

/**
 * dsh refuses a message for its images without naming the image or the limit.
 * @param {File[]} images
 */
export async function explainRefusal(images) {
  const findings = await Promise.all(images.map(findFault));
  if (images.length > LIMITS.images) findings.push(`It has ${images.length} images, and the limit is ${LIMITS.images}.`);
  return findings.filter(Boolean).join(' ') || `Its images are ${images.map(({ name }) => name).join(', ')}.`;
}

/** @param {File} image */
async function findFault(image) {
  if (image.size > LIMITS.bytes) return `${image.name} has ${size(image.size)}, and the limit is ${size(LIMITS.bytes)}.`;
  const bitmap = await createImageBitmap(image).catch(() => undefined);
  if (!bitmap) return `${image.name} is damaged.`;
  const { width, height } = bitmap;
  bitmap.close();
  const fits = Math.max(width, height) <= LIMITS.side && width * height <= LIMITS.pixels;
  return fits ? '' : `${image.name} has ${width} × ${height} pixels, and the limit is ${LIMITS.side} a side and ${LIMITS.pixels / 1e6} million in all.`;
}

/**
 * @param {File} file
 * @returns {Promise<string>}
 */
export function base64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result).split(',')[1]);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read any more.`));
    reader.readAsDataURL(file);
  });
}

/**
 * @param {Attached[]} files
 * @param {((attached: Attached) => void) | false} remove
 */
export function chips(files, remove) {
  const chip = (/** @type {Attached} */ attached) =>
    h(
      'span',
      { key: attached.id, class: 'chip' },
      attached.name,
      !attached.file && h('span', { class: 'problem' }, ' lost in a reload'),
      attached.file && attached.progress !== undefined && h('progress', { value: attached.progress, 'aria-label': `Upload of ${attached.name}` }),
      remove && button('×', () => remove(attached), { class: 'quiet', 'aria-label': `Remove ${attached.name}` }),
    );
  return files.length > 0 && h('div', { class: 'chips' }, files.map(chip));
}
