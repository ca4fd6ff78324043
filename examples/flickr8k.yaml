# Flickr8k captions, exactly as Megatron-Bridge's Step37Flickr8kSFTDataProvider serves them:
#
#     cfg.dataset = MixedPackedDataProvider(recipe="flickr8k.yaml", step="step37")
#
# Put the dataset (intro/flickr8k on the Hugging Face Hub) in flickr8k/ and the model's tokenizer in
# step37-tokenizer/, both beside this file, or change the two paths.
tokenizer: ./step37-tokenizer
max_length: 2048
oversize_policy: drop
layout: pack_samples  # A sample takes one position less than it has tokens.
image_tokens: 169
loss: after_prompt

# Bridge's order. Leave these three lines out for tighter packs.
mixing: bridge
strategy: next_fit
shuffle_by: position

sources:
  - name: flickr8k
    path: flickr8k/train/metadata.csv
    columns: {images: file_name, caption: caption_0}
    prompt: Describe this image in one sentence.
    on_error: skip  # Rows with no file name or no caption are counted and listed.
