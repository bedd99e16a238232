class Qwen2_5_VisionTransformerStaticShape:
    def get_image_embeds(self, pixel_values, grid_thw, vision_buckets):
        raise NotImplementedError("only the seam check reads this")
